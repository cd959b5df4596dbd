"""What a device can do, launching a kernel, and registering an op."""
