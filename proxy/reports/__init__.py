"""What `status`, `why` and `doctor` find out. The gateway and the commands share it."""
