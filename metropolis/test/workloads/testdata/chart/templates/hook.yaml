apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-check
  annotations:
    helm.sh/hook: post-install
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: check
          image: {{ .Values.image }}
          args:
            - sh
            - -ec
            - |
              {{- range until (int .Values.replicas) }}
              wget -qO- http://{{ $.Release.Name }}-{{ . }}.{{ $.Release.Name }}:8080/hostname
              {{- end }}
