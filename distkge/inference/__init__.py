"""From a trained model to ranks, predictions, exports and reports."""
