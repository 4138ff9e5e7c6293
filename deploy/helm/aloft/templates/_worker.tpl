{{- define "aloft.workerContainer" -}}
name: worker
image: {{ print (include "aloft.image" .) (.cuda | ternary "-cuda" "") | quote }}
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
  {{- with .Values.tlsSecret }}
  - { name: ca, secret: { secretName: {{ quote . }}, items: [{ key: ca.crt, path: ca.crt }] } }
  {{- end }}
{{- end }}

{{/* The pod template of one pool. */}}
{{- define "aloft.workerPod" -}}
{{- $context := dict "Values" .root.Values "Chart" .root.Chart "cuda" (hasPrefix "cuda" (.pool.device | default "")) }}
{{- $container := include "aloft.overlay" (dict "base" (include "aloft.workerContainer" $context | fromYaml) "over" .pool.container) | fromYaml }}
{{- $spec := set (include "aloft.workerSpec" .root | fromYaml) "containers" (list $container) -}}
metadata:
  labels:
    {{- include "aloft.labels" .root | nindent 4 }}
    app.kubernetes.io/component: worker
spec:
  {{- include "aloft.overlay" (dict "base" $spec "over" .pool.pod) | nindent 2 }}
{{- end }}
