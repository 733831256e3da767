"""The training step, the loop around it, and the choices made before it starts."""
