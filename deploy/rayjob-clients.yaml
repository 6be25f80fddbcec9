# The port of outside clients, for a RayJob whose entrypoint has --listen 0.0.0.0:7400.
# For clients outside the cluster, change the type to LoadBalancer or NodePort.
apiVersion: v1
kind: Service
metadata:
  name: volery-clients
spec:
  type: ClusterIP
  selector: {app: volery-head}
  ports: [{name: clients, port: 7400, targetPort: 7400}]
