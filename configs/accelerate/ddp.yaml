# DDP in fp16 on two devices. Options on the command line win over this file:
#   accelerate launch --config_file configs/accelerate/ddp.yaml --num_processes 8 qa_dist/train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # also for CPUs, where MULTI_CPU starts a single process
mixed_precision: fp16
num_machines: 1
num_processes: 2
main_process_port: 0 # any free one; give a real port for several machines
use_cpu: false
