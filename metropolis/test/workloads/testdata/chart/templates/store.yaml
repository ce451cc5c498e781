apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
spec:
  serviceName: {{ .Release.Name }}
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        trusted-by: {{ .Release.Name }}
    spec:
      securityContext: {runAsUser: 1000, fsGroup: 1000}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: {{ .Release.Name }}
      containers:
        - name: store
          image: {{ .Values.image }}
          args: [sh, -c, httpd -p 9090 -h /data && exec demo]
          readinessProbe: {tcpSocket: {port: 9090}, periodSeconds: 1}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: {{ .Values.storage }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  clusterIP: None
  ports: [{name: data, port: 9090}]
  selector:
    app: {{ .Release.Name }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-public
spec:
  type: LoadBalancer
  ports: [{name: http, port: 80, targetPort: 8080}]
  selector:
    app: {{ .Release.Name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels:
      app: {{ .Release.Name }}
  ingress:
    - ports: [{port: 8080}]
    - ports: [{port: 9090}]
      from:
        - podSelector:
            matchLabels:
              trusted-by: {{ .Release.Name }}
