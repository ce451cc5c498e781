{{- $name := printf "%s-webhook" .Release.Name }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA $name 1 }}
{{- $pair := genSignedCert $host nil (list $host) 1 $ca }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $pair.Cert }}
  tls.key: {{ b64enc $pair.Key }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels:
      app: {{ $name }}
  template:
    metadata:
      labels:
        app: {{ $name }}
    spec:
      containers:
        - name: webhook
          image: {{ .Values.webhookImage }}
          volumeMounts: [{name: tls, mountPath: /tls}]
      volumes:
        - name: tls
          secret:
            secretName: {{ $name }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  ports: [{port: 443, targetPort: 8443}]
  selector:
    app: {{ $name }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
webhooks:
  - name: {{ $host }}
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
    objectSelector:
      matchLabels:
        checked-by: {{ .Release.Name }}
    clientConfig:
      caBundle: {{ b64enc $ca.Cert }}
      service:
        name: {{ $name }}
        namespace: {{ .Release.Namespace }}
