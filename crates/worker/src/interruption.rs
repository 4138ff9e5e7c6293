//! EC2's two-minute notice, from the instance's metadata service (IMDSv2).

use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use ureq::Agent;

const POLL: Duration = Duration::from_secs(2);
const CALL_LIMIT: Duration = Duration::from_secs(2);

/// Completes when the service at `url` says that the machine is to be taken back.
pub async fn notice(url: &str) {
    let agent: Agent =
        Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(CALL_LIMIT)).build().into();
    let mut was_failing = false;
    loop {
        let (agent, url) = (agent.clone(), url.to_owned());
        match spawn_blocking(move || is_given(&agent, &url)).await {
            Ok(Ok(true)) => return,
            Ok(Err(error)) if !std::mem::replace(&mut was_failing, true) => {
                tracing::warn!(%error, "cannot ask for the interruption notice, so there may be no warning")
            }
            outcome => was_failing &= !matches!(outcome, Ok(Ok(false))),
        }
        sleep(POLL).await;
    }
}

fn is_given(agent: &Agent, url: &str) -> Result<bool, ureq::Error> {
    let token = agent.put(format!("{url}/latest/api/token")).header("x-aws-ec2-metadata-token-ttl-seconds", "60");
    let token = token.send_empty()?.body_mut().read_to_string()?;
    match agent
        .get(format!("{url}/latest/meta-data/spot/instance-action"))
        .header("x-aws-ec2-metadata-token", token.trim())
        .call()
    {
        Ok(_) => Ok(true),
        Err(ureq::Error::StatusCode(404)) => Ok(false),
        Err(error) => Err(error),
    }
}
