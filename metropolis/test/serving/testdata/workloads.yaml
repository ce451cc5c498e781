# As an ingress controller often is: no drain evicts it, and it stops at once.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-3, node-4]}]}]
      containers:
        - name: web
          image: metropolis.local/demo:1
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: anywhere}
spec: {type: LoadBalancer, loadBalancerIP: 10.147.100.200, clusterIP: 10.224.0.80, selector: {app: front}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: remembered}
spec: {type: LoadBalancer, loadBalancerIP: 10.147.100.201, externalTrafficPolicy: Local, selector: {app: front}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: asked}
spec: {type: LoadBalancer, loadBalancerIP: 10.147.100.202, externalTrafficPolicy: Local, selector: {app: front}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ledger}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ledger}
spec:
  selector: {matchLabels: {app: ledger}}
  template:
    metadata: {labels: {app: ledger}}
    spec:
      nodeSelector: {kubernetes.io/hostname: node-3}
      containers:
        - name: ledger
          image: metropolis.local/demo:1
          args:
            - sh
            - -ec
            - |
              mkdir -p /ledger/cgi-bin
              cat >/ledger/cgi-bin/append <<'END'
              #!/usr/bin/sh
              echo "$QUERY_STRING" >>/ledger/data/ledger && sync /ledger/data/ledger /ledger/data && printf 'Content-Type: text/plain\r\n\r\n%s' "$QUERY_STRING"
              END
              chmod +x /ledger/cgi-bin/append
              touch /ledger/data/ledger
              httpd -p 9090 -h /ledger
              exec demo
          ports: [{containerPort: 9090, hostPort: 9090}, {containerPort: 8080, hostPort: 8088}]
          volumeMounts: [{name: data, mountPath: /ledger/data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: ledger}}]
---
# Nothing calls this one. Its endpoint changes, to show whether a worker hears the API.
apiVersion: v1
kind: Service
metadata: {name: news}
spec: {type: LoadBalancer, loadBalancerIP: 10.147.100.203, externalTrafficPolicy: Local, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: news, labels: {kubernetes.io/service-name: news}}
addressType: IPv4
ports: [{port: 80}]
endpoints: []
