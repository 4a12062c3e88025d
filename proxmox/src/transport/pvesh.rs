//! Sends a call through `pvesh`, which root can run on any host without a token.

use std::process::Stdio;

use reqwest::Method;
use serde_json::Value;
use tokio::process::Command;

use crate::error::{Error, ErrorKind, Result, one_line};
use crate::request::Request;

pub async fn send(request: &Request) -> Result<Value> {
    let failure = |kind, message: String| Error::new(kind, request.to_string(), message);
    let verb = match request.method {
        _ if request.upload.is_some() => {
            return Err(failure(ErrorKind::Unsupported, "pvesh cannot upload".into()));
        }
        Method::POST => "create",
        Method::PUT => "set",
        Method::DELETE => "delete",
        _ => "get",
    };
    let mut command = Command::new("pvesh");
    command.args([verb, &format!("/{}", request.segments.join("/"))]).stdin(Stdio::null());
    for (key, value) in request.params.iter().chain([("output-format", "json")]) {
        command.args([&format!("--{key}"), value]);
    }
    let output = command.output().await.map_err(|error| {
        failure(ErrorKind::Connect, format!("cannot run pvesh: {error}"))
            .with_remedy("run this as root on a Proxmox VE host")
    })?;
    let said = one_line(&String::from_utf8_lossy(&output.stderr));
    match output.status.code() {
        Some(0) => {}
        Some(_) => return Err(failure(ErrorKind::of_message(&said), said)),
        None => return Err(failure(ErrorKind::Interrupted, format!("pvesh has ended by {}", output.status))),
    }
    // A task's log comes before the reply, and a call without a result prints nothing.
    let last_line = output.stdout.trim_ascii().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    match serde_json::from_slice(last_line) {
        Ok(data) => Ok(data),
        Err(_) if !request.is_read() => Ok(Value::Null),
        Err(_) => Err(failure(ErrorKind::BadReply, "pvesh printed no JSON".into())
            .with_remedy("see whether it works by hand")),
    }
}
