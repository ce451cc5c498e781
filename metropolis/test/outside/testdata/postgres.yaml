apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {selector: {app: postgres}, ports: [{port: 5432}]}
---
# It runs as a user, with no fsGroup.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      containers:
        - name: postgres
          image: postgres
          env: [{name: PGDATA, value: /data/pgdata}]
          command:
            - sh
            - -ec
            - |
              [ -e $PGDATA/PG_VERSION ] || { initdb --auth trust; echo host all all all trust >>$PGDATA/pg_hba.conf; }
              exec postgres -h 0.0.0.0
          readinessProbe: {exec: {command: [pg_isready]}, periodSeconds: 2}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 256Mi}}}
