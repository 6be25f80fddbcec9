# docker compose -f docker-compose.yml -f deploy/gpu.yml up
# Needs the NVIDIA Container Toolkit. Every node sees the GPU, as a supervisor renders one frame to learn its shape.
x-gpu: &gpu
  environment: &gpu-environment
    NVIDIA_DRIVER_CAPABILITIES: compute,utility,graphics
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
