"""What runs the scheduler's steps, on each kind of device."""
