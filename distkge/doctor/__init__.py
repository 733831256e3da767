"""`distkge doctor`: shows that the devices, the ranks and the storage work, before a long job."""
