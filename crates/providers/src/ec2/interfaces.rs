//! A launch template's network interfaces. Where it has any, EC2 takes a subnet and security groups only within those.

use serde::Deserialize;

use super::api::{Api, Fault, Form, Set};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Versions {
    launch_template_version_set: Set<Version>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    launch_template_data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    network_interface_set: Option<Set<Interface>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Interface {
    device_index: Option<u32>,
    network_card_index: Option<u32>,
    interface_type: Option<String>,
    associate_public_ip_address: Option<bool>,
    delete_on_termination: Option<bool>,
    ipv6_address_count: Option<u32>,
    subnet_id: Option<String>,
    group_set: Option<Groups>,
}

#[derive(Deserialize)]
struct Groups {
    #[serde(default, rename = "groupId", alias = "item")]
    ids: Vec<String>,
}

/// The field that names a template, which may be given by its id or by its name.
pub fn template_field(template: &str) -> &'static str {
    if template.starts_with("lt-") { "LaunchTemplateId" } else { "LaunchTemplateName" }
}

pub async fn read(api: &Api, template: &str) -> Result<Vec<Interface>, Fault> {
    let form = Form::new("DescribeLaunchTemplateVersions").with(template_field(template), template);
    let mut versions: Versions = api.call(&form.list("LaunchTemplateVersion", ["$Default"])).await?;
    let data = versions.launch_template_version_set.item.pop().map(|version| version.launch_template_data);
    Ok(data.and_then(|data| data.network_interface_set).map(|set| set.item).unwrap_or_default())
}

/// Puts a launch in `subnet` and `groups`, where those are given. A launch's interfaces replace its template's, so the
/// template's settings are repeated.
pub fn place(mut form: Form, interfaces: &[Interface], subnet: Option<&String>, groups: &[String]) -> Form {
    if interfaces.is_empty() {
        return form.maybe("SubnetId", subnet).list("SecurityGroupId", groups);
    }
    for (number, own) in (1..).zip(interfaces) {
        let field = |name: &str| format!("NetworkInterface.{number}.{name}");
        let groups = own.group_set.as_ref().filter(|_| groups.is_empty()).map_or(groups, |own| &own.ids);
        form = form
            .with(&field("DeviceIndex"), own.device_index.unwrap_or(0))
            .maybe(&field("NetworkCardIndex"), own.network_card_index)
            .maybe(&field("InterfaceType"), own.interface_type.as_ref())
            .maybe(&field("AssociatePublicIpAddress"), own.associate_public_ip_address)
            .maybe(&field("DeleteOnTermination"), own.delete_on_termination)
            .maybe(&field("Ipv6AddressCount"), own.ipv6_address_count)
            .maybe(&field("SubnetId"), subnet.or(own.subnet_id.as_ref()))
            .list(&field("SecurityGroupId"), groups);
    }
    form
}
