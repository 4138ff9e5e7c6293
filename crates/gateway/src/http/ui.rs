//! The dashboard's files. They hold no data: the page asks for the admin key, and calls `/admin/…` with it.

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;

use super::app::App;

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Nothing from elsewhere, nothing inline, and no frame around it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal: $kind:expr,)*) => {
        [$((concat!("/ui/", $name), $kind, include_str!(concat!("../../ui/", $name))),)*]
    };
}

pub fn routes() -> Router<App> {
    let page = ("/ui", "text/html; charset=utf-8", include_str!("../../ui/index.html"));
    let files = files! {
        "style.css": "text/css; charset=utf-8",
        "icon.svg": "image/svg+xml",
        "api.js": SCRIPT,
        "charts.js": SCRIPT,
        "dom.js": SCRIPT,
        "fleet.js": SCRIPT,
        "format.js": SCRIPT,
        "freshness.js": SCRIPT,
        "main.js": SCRIPT,
        "outlook.js": SCRIPT,
        "playground.js": SCRIPT,
        "spend.js": SCRIPT,
        "vendor/chart.umd.min.js": SCRIPT,
    };
    let router = Router::new().route("/ui/", get(Redirect::permanent("../ui")));
    files.into_iter().chain([page]).fold(router, |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
