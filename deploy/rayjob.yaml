# kubectl apply -f deploy/rayjob.yaml, with KubeRay 1.5.1 or later.
# First push the image (docker build --file deploy/Dockerfile .) and put its name below, and make the claim
# volery-runs: ReadWriteMany storage that user 1000 can write. The GPU's node needs NVIDIA's driver 580 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: volery
spec:
  # The run's folder is named after its settings, so a retry, which gets a new cluster, resumes it.
  entrypoint: >-
    volery train sac --env HalfCheetah-v5 --resume-if-present --autoscaling
    --learner.device cuda --actors.count 6 --replay.shards 2
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    # Ray's default, but KubeRay sets the pods up for it only when told.
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: volery-head}
        spec:
          securityContext: &security {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          terminationGracePeriodSeconds: 60
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: volery-runs}
          containers:
            - name: head
              image: &image volery:0.1.0
              volumeMounts: &mounts [{name: runs, mountPath: /runs}]
              resources:
                limits: {cpu: "2", memory: 6Gi}
            - name: volery-metrics
              image: *image
              args: [metrics, /runs, --host, 0.0.0.0]
              ports: [{name: volery-metrics, containerPort: 9464}]
              volumeMounts: *mounts
              resources:
                limits: {cpu: 250m, memory: 256Mi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
      - groupName: cpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 8Gi}
