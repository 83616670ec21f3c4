services:
  outrider:
    build:
      target: cuda
    gpus: all
    shm_size: 1g # for NCCL
