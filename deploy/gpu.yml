# docker compose -f docker-compose.yml -f deploy/gpu.yml up
# Needs the NVIDIA Container Toolkit and driver 580 or later. Without a GPU that torch can use, the job fails.
# Every node sees the GPU, as a supervisor renders one frame to learn its shape.
x-gpu: &gpu
  environment: &gpu-environment
    MUJOCO_GL: egl
    VOLERY_GPU_COMMAND: ""
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  head: *gpu
  worker: *gpu
  volery: *gpu
  job:
    <<: *gpu
    environment:
      <<: *gpu-environment
      VOLERY_JOB_FLAGS: --learner.device cuda --learner.gpus 0.5 --actors.gpus 0.01 --eval.gpus 0.01
