# Copy this, fill it in, and pass it as --site or export it as QA_DIST_SITE.
cluster:
  partition: gpu
  account: my-project
  qos: normal
  gpu_type: a100
  cpus_per_task: 4 # for each training process
  time_minutes: 240 # runs that need longer save, requeue and go on
  max_parallel: 8 # jobs running at once
  max_queued: 200 # jobs in the queue at once: the QOS's MaxSubmitJobs
  max_array_size: 1000 # at most MaxArraySize in `scontrol show config`
  setup:
    - module load cuda
  sbatch:
    mail-type: FAIL

# The site's own copies of known data, relative to this file.
# files:
#   glove-840b-300d: /datasets/glove.840B.300d.zip
