"""Several machines: workers that hold parts of a model, and replicas that share traffic."""
