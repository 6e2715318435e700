"""The options of serving on Ray."""

from paceline.options.base import Options, option


class ReplicaOptions(Options):
    replicas: int = option(2, "Copies of the model.", ge=1, le=100)
    replica_gpus: float = option(0.0, "GPUs that Ray gives to each, or a share of one.", ge=0)
    fronts: int = option(2, "Processes that pass requests on to the replicas.", ge=1, le=100)
