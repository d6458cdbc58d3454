"""An outside scheduler's jobs: what hurts them, their requeues, and `nvlctl run` inside them."""
