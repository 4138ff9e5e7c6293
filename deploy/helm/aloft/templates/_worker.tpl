{{- define "aloft.workerContainer" -}}
name: worker
image: {{ print (include "aloft.image" .) .suffix | quote }}
{{ include "aloft.containerSecurity" . }}
env:
  - { name: ALOFT_HEALTH_FILE, value: /tmp/aloft-health }
  {{- include "aloft.hubToken" . | nindent 2 }}
  {{- if .Values.tlsSecret }}
  - { name: SSL_CERT_DIR, value: "/etc/ssl/certs:/etc/aloft-ca" }
  {{- end }}
volumeMounts:
  - { name: models, mountPath: /var/lib/aloft }
  - { name: tmp, mountPath: /tmp }
  {{- if .engine }}
  - { name: shm, mountPath: /dev/shm }
  {{- end }}
  {{- if .Values.tlsSecret }}
  - { name: ca, mountPath: /etc/aloft-ca }
  {{- end }}
readinessProbe:
  exec: { command: [aloft, health] }
  timeoutSeconds: 5
{{- end }}

{{- define "aloft.workerSpec" -}}
{{ include "aloft.podSecurity" . }}
# A worker hands its requests back within a second.
terminationGracePeriodSeconds: 10
volumes:
  - { name: models, emptyDir: {} }
  - { name: tmp, emptyDir: {} }
  {{- if .engine }}
  # An engine's processes talk through shared memory, of which a container has only 64 MiB.
  - { name: shm, emptyDir: { medium: Memory, sizeLimit: 4Gi } }
  {{- end }}
  {{- with .Values.tlsSecret }}
  - { name: ca, secret: { secretName: {{ quote . }}, items: [{ key: ca.crt, path: ca.crt }] } }
  {{- end }}
{{- end }}

{{/* The pod template of one pool. */}}
{{- define "aloft.workerPod" -}}
{{- $suffix := hasPrefix "cuda" (.pool.device | default "") | ternary "-cuda" "" }}
{{- with .pool.engine }}
{{- if ne (toString .) "vllm" }}
{{- fail "a pool's `engine` chooses its image, and can only be `vllm`; for another engine, set container.image" }}
{{- end }}
{{- $suffix = "-vllm" }}
{{- end }}
{{- $context := dict "Values" .root.Values "Chart" .root.Chart "suffix" $suffix "engine" .pool.engine }}
{{- $container := include "aloft.overlay" (dict "base" (include "aloft.workerContainer" $context | fromYaml) "over" .pool.container) | fromYaml }}
{{- $spec := set (include "aloft.workerSpec" $context | fromYaml) "containers" (list $container) -}}
metadata:
  labels:
    {{- include "aloft.labels" .root | nindent 4 }}
    app.kubernetes.io/component: worker
spec:
  {{- include "aloft.overlay" (dict "base" $spec "over" .pool.pod) | nindent 2 }}
{{- end }}
