"""A shard: one rank's slice of the model, behind the shard protocol."""
