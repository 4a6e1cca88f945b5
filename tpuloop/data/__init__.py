"""Which sample comes next, with which randomness, and how it reaches the device."""
