"""The decoder's operations, for each kind of device."""
