"""What callers hand over: arrays of every kind, the devices that they live on, and the other arguments."""
