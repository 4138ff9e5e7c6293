//! The values of `format` that pydantic and zod write.

/// Those that llguidance knows. OpenAI takes them all but `uri`.
pub const STANDARD: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Any string has these.
pub const FREE: [&str; 3] = ["binary", "password", "path"];
/// A string can match the pattern for one of these, and still be wrong.
pub const APPROXIMATE: [&str; 4] = ["ipv4network", "ipv6network", "ipvanynetwork", "jwt"];

const HEX: &str = "[0-9a-fA-F]";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";

/// A standard format, all of whose strings have the given one.
pub fn narrowed(name: &str) -> &str {
    match name {
        "guid" => "uuid",
        "url" | "iri" | "multi-host-uri" => "uri",
        "idn-email" => "email",
        "idn-hostname" => "hostname",
        other => other,
    }
}

/// It may leave out a format's rare forms.
pub fn pattern(name: &str) -> Option<String> {
    let ipv4 = format!(r"({OCTET}\.){{3}}{OCTET}");
    let (ipv4_net, ipv6_net) =
        (format!("{ipv4}/(3[0-2]|[12]?[0-9])"), format!("{}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])", ipv6()));
    let email = format!(r"[\w+'-]+(\.[\w+'-]+)*@({LABEL}\.)+[a-zA-Z]{{2,}}");
    let base64 = |digit: &str| format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?");
    let body = match name {
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            format!("{HEX}{{8}}-{HEX}{{4}}-{}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}", &name[4..])
        }
        "date" => "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)".into(),
        "ipv4" => ipv4,
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{ipv4}|{}", ipv6()),
        "ipv4interface" | "ipv4network" => ipv4_net,
        "ipv6interface" | "ipv6network" => ipv6_net,
        "ipvanyinterface" | "ipvanynetwork" => format!("{ipv4_net}|{ipv6_net}"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "uri" => r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[0-9a-fA-F]{2})+".into(),
        "email" => email,
        "name-email" => format!(r"\w+( \w+)* <{email}>|{email}"),
        "base64" | "byte" => base64("[A-Za-z0-9+/]"),
        "base64url" => base64(r"[\w-]"),
        "jwt" => r"[\w-]+\.[\w-]+\.[\w-]*".into(),
        "fraction" => r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?".into(),
        "json-pointer" => "(/([^~/]|~[01])*)*".into(),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

/// Eight groups, or at most seven around a `::`.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let up_to = |most: usize| match most {
        0 => String::new(),
        _ => format!("({group}(:{group}){{0,{}}})?", most - 1),
    };
    let shortened = (0..8).map(|before| format!("|{}::{}", up_to(before), up_to(7 - before)));
    format!("({group}(:{group}){{7}}{})", shortened.collect::<String>())
}
