{{- define "aloft.name" -}}
{{ ternary .Release.Name (printf "%s-aloft" .Release.Name) (contains "aloft" .Release.Name) | trunc 44 | trimSuffix "-" }}
{{- end }}

{{/* toJson keeps a tag that YAML took for a number from becoming 2.0261225e+07. */}}
{{- define "aloft.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" }}
{{- end }}

{{- define "aloft.keys" -}}
{{ .Values.keysSecret | default (include "aloft.name" .) }}
{{- end }}

{{- define "aloft.host" -}}
{{ include "aloft.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "aloft.labels" -}}
app.kubernetes.io/name: aloft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "aloft.gatewayLabels" -}}
{{ include "aloft.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "aloft.podSecurity" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "aloft.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "aloft.hubToken" -}}
{{- with .Values.huggingFaceSecret -}}
- name: HF_TOKEN
  valueFrom: { secretKeyRef: { name: {{ quote . }}, key: token } }
{{- end }}
{{- end }}

{{/* JSON's strings, numbers and lists are TOML's too. A map becomes an inline table. */}}
{{- define "aloft.tomlValue" -}}
{{- if kindIs "map" . }}
{{- $fields := list }}
{{- range $key, $value := . }}
{{- $fields = append $fields (printf "%s = %s" (toJson $key) (include "aloft.tomlValue" $value)) }}
{{- end }}
{{- printf "{ %s }" (join ", " $fields) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}

{{- define "aloft.toml" -}}
{{- range $key, $value := . }}
{{- if has $key (list "listen" "data_dir" "require_keys" "database" "database_env" "tls" "provider") }}
{{- fail (printf "the chart sets `%s` itself; see values.yaml" $key) }}
{{- end }}
{{ $key }} = {{ include "aloft.tomlValue" $value }}
{{- end }}
{{- end }}

{{/* Lays `over` on `base`. Lists are joined, and an item replaces the chart's own of the same name. */}}
{{- define "aloft.overlay" -}}
{{- $merged := mergeOverwrite (deepCopy .base) (deepCopy (.over | default dict)) }}
{{- range $key, $items := .over }}
{{- if and (kindIs "slice" $items) (get $.base $key) }}
{{- $names := list }}
{{- range $items }}{{ $names = append $names .name }}{{ end }}
{{- $kept := list }}
{{- range get $.base $key }}{{ if not (has .name $names) }}{{ $kept = append $kept . }}{{ end }}{{ end }}
{{- $_ := set $merged $key (concat $kept $items) }}
{{- end }}
{{- end }}
{{- toYaml $merged }}
{{- end }}
