//! `aloft import litellm`.

use aloft_testkit::upstream::{Behaviour, FakeUpstream};
use serde_json::json;

use crate::process::{Serving, aloft, project, stdout};

const CONFIG: &str = r#"
model_list:
  - model_name: llama
    litellm_params: &own
      model: hosted_vllm/meta-llama/Llama-3.1-8B-Instruct
      api_base: http://10.0.0.5:8000/v1/
      api_key: none
  - model_name: llama
    litellm_params:
      <<: *own
      api_base: http://10.0.0.6:8000/v1
  - model_name: gpt-4.1
    litellm_params: {model: azure/eu, api_base: "https://eu.example.com/", api_version: 2024-10-21, api_key: os.environ/EU_KEY, rpm: 300}
  - model_name: gpt-4.1
    litellm_params: {model: gpt-4.1, api_key: sk-hunter2, rpm: 100, timeout: 90.5, temperature: 0.2}
    model_info: {input_cost_per_token: 2e-06, output_cost_per_token: 0.000008, max_input_tokens: 100000}
  - model_name: claude
    litellm_params: {model: bedrock/anthropic.claude, aws_secret_access_key: hunter2}
  - model_name: "*"
    litellm_params: {model: "openai/*"}
router_settings:
  routing_strategy: latency-based-routing
  num_retries: 3
  model_group_alias: {chat: llama}
  fallbacks: [{llama: [gpt-4.1, claude]}, {gpt-4.1: [llama]}]
general_settings:
  master_key: sk-hunter2
"#;

fn import(config: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.yaml"), config).unwrap();
    stdout(&mut aloft(folder.path(), &["import", "litellm", "config.yaml"]))
}

#[test]
fn what_carries_over_is_a_registry_and_the_rest_is_listed_with_no_secret() {
    let registry = import(CONFIG);
    assert!(!registry.contains("hunter2"));
    assert_eq!(import(&format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"))), registry);
    insta::assert_snapshot!(registry);
}

#[test]
fn an_imported_model_answers_by_its_old_name() {
    let upstream = FakeUpstream::start(Behaviour::Answers);
    let params = format!("{{model: openai/theirs, api_base: '{}'}}", upstream.url);
    let project = project(&import(&format!("model_list:\n- {{model_name: chat, litellm_params: {params}}}")));
    let key = stdout(&mut aloft(project.path(), &["keys", "create", "default"]));
    let server = Serving::start(project.path(), &[]);
    server
        .client
        .with_key(key.trim())
        .post("/chat/completions", &json!({ "model": "chat", "messages": [{ "role": "user", "content": "hi" }] }))
        .ok();
    assert_eq!(upstream.requests().pop().unwrap().1["model"], "theirs");
}

#[test]
fn a_servers_address_is_found_wherever_litellm_would_find_it() {
    let own = "http://10.0.0.5/v1";
    let azure = "https://r.example.com/openai/deployments/d";
    for (params, rest, url) in [
        (
            "model: openai/m, litellm_credential_name: c".into(),
            format!("credential_list: [{{credential_name: c, credential_values: {{api_base: '{own}'}}}}]"),
            own,
        ),
        ("model: openai/m".into(), format!("environment_variables: {{OPENAI_BASE_URL: '{own}'}}\n---\n"), own),
        ("model: m".into(), format!("litellm_settings: {{}}\nlitellm_settings: {{api_base: '{own}'}}"), own),
        (format!("model: azure/m, api_base: '{azure}/chat/completions?api-version=2024-10-21'"), String::new(), azure),
    ] {
        let registry = import(&format!("model_list: [{{model_name: a, litellm_params: {{{params}}}}}]\n{rest}"));
        assert!(registry.contains(&format!("url = \"{url}\"")), "{registry}");
    }
}
