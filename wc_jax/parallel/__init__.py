"""The device mesh, the sharding rule and the attention kernel."""
