"""Machine code generated for the host. Addresses go in and out; nothing here sees a tensor."""
