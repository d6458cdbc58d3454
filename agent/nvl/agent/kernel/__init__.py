"""Reading the kernel log, and naming the Xids and other faults in it."""
