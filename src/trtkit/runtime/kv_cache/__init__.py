"""Which KV blocks each request holds. The executors hold what is in them."""
