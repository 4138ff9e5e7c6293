apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
data:
  models.toml: |
    [server]
    listen = "0.0.0.0:8080"
    data_dir = "/var/lib/aloft/data"
    require_keys = true
    {{- if .Values.database.secret }}
    database_env = "DATABASE_URL"
    {{- end }}
    {{- if .Values.tlsSecret }}
    tls = { certificate = "/etc/aloft-tls/tls.crt", key = "/etc/aloft-tls/tls.key" }
    {{- end }}
    {{- include "aloft.toml" .Values.server | indent 4 }}

    [fleet]
    {{- $url := printf "%s://%s:%v" (empty .Values.tlsSecret | ternary "http" "https") (include "aloft.host" .) .Values.service.port }}
    {{- include "aloft.toml" (merge (deepCopy .Values.fleet) (dict "join_url" $url)) | indent 4 }}
    {{- range $name, $pool := .Values.pools }}
    {{- if $pool }}

    [pools.{{ toJson $name }}]
    provider = "kubernetes"
    {{- include "aloft.toml" (omit $pool "engine" "pod" "container" "pending_timeout") | indent 4 }}

    [pools.{{ toJson $name }}.kubernetes]
    template = {{ printf "%s.yaml" $name | toJson }}
    namespace = {{ toJson $.Release.Namespace }}
    {{- include "aloft.toml" (pick $pool "pending_timeout") | indent 4 }}
    {{- end }}
    {{- end }}
    {{ .Values.registry | nindent 4 }}
  {{- range $name, $pool := .Values.pools }}
  {{- if $pool }}
  {{ printf "%s.yaml" $name | quote }}: |
    {{- include "aloft.workerPod" (dict "root" $ "pool" $pool) | nindent 4 }}
  {{- end }}
  {{- end }}
