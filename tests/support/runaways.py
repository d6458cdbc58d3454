"""Commands that exceed a small limit. Each is bounded, and would be harmless without one."""

#: A worker takes 300 MiB. Its parent takes no notice of its death.
HOG = "head -c 300M /dev/zero | tail -c 300M > /dev/null"
LEAKY_WORKER = f"{HOG}; sleep 120"
#: Up to 200 processes. Each round's shell gives up at a refused fork, and the next one tries again.
FORKER = (
    "trap '' TERM; for round in $(seq 20); do "
    "sh -c 'for each in 0 1 2 3 4 5 6 7 8 9; do sleep 120 & done'; done; exec sleep 120"
)
