# For the cluster that slurm/sandbox starts. Its GPUs are not real, and its nodes share your cores.
cluster:
  partition: main
  gpus_per_node: 0
  cpus_per_task: 1
  time_minutes: 30
  max_parallel: 2
