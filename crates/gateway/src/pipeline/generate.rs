//! Generating an answer that the cache lacks: admit, reserve, attempt, settle.

use aloft_types::{ApiError, Usage};

use super::attempt;
use crate::backend::{BackendRequest, Context, Proxy, Settlement, Work};
use crate::cache::EventWriter;
use crate::metering::RequestMeter;

struct Generated {
    usage: Usage,
    is_repeatable: bool,
}

pub async fn run(work: Work, mut writer: EventWriter, meter: RequestMeter) {
    let outcome = admit_and_answer(&work, Context { writer: &writer, meter: &meter }).await;
    let unread = writer.take_memory();
    meter.update(|stats| stats.unread_memory = Some(unread));
    match outcome {
        Ok(Generated { usage, is_repeatable }) => writer.finish(usage, is_repeatable),
        Err(error) => writer.fail(error),
    }
}

async fn admit_and_answer(work: &Work, context: Context<'_>) -> Result<Generated, ApiError> {
    match work {
        Work::Native { model, request, is_streamed } => {
            let admitted = model.admit(request, *is_streamed, context).await;
            answer(admitted.inspect_err(|error| model.count_refusal(error, context))?, context.meter).await
        }
        Work::Rendered { model, request } => {
            let admitted = model.admit_rendered(request, context);
            answer(admitted.inspect_err(|error| model.count_refusal(error, context))?, context.meter).await
        }
        Work::Upstream { upstream, request } => answer(Proxy::new(upstream, request, context), context.meter).await,
    }
}

async fn answer(mut request: impl BackendRequest, meter: &RequestMeter) -> Result<Generated, ApiError> {
    let mut outcome = Ok(());
    if let Some(estimate) = request.estimate() {
        meter.reserve(estimate)?;
        outcome = attempt::until_done(&mut request, || _ = meter.update(|stats| stats.attempts += 1)).await;
    }
    let Settlement { usage, machines, is_repeatable } = request.settle(outcome.is_ok());
    meter.update(|stats| (stats.usage, stats.machines) = (usage, machines));
    outcome.map(|()| Generated { usage: usage.unwrap_or_default(), is_repeatable })
}
