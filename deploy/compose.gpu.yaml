services:
  outrider:
    image: outrider:0.1.0
    build:
      target: cuda
    gpus: all
    shm_size: 1g # for NCCL
