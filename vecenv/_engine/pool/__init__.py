"""The caller's side: turning calls into jobs, waiting for them, and mending failures."""
