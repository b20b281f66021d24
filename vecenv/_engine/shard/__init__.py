"""The worker's side: some members, and everything that is done to them."""
