# DeepSpeed on two devices, from the root of a checkout:
#   accelerate launch --config_file configs/accelerate/deepspeed.yaml qa_dist/train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: configs/deepspeed/zero2.json
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2
use_cpu: false
