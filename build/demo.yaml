# What make up runs: a web server, and a Service in front of it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: demo
  labels: {app: demo}
spec:
  selector:
    matchLabels: {app: demo}
  template:
    metadata:
      labels: {app: demo}
    spec:
      containers:
        - name: demo
          image: metropolis.local/demo:1
          ports:
            - {name: http, containerPort: 8080}
---
apiVersion: v1
kind: Service
metadata:
  name: demo
  labels: {app: demo}
spec:
  selector: {app: demo}
  ports:
    - {name: http, port: 80, targetPort: http}
