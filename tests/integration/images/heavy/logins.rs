//! TLS and credentials: that they work, and that they go nowhere else.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::images::mock::{Mock, Reply};
use crate::images::*;

const SECURE: &str = "localhost:5443";
/// For the password `sesame`.
const BCRYPT: &str = "$2b$04$KFVXEEasKd5hofKmuPR3BOpmgcBXJcKy8zCVaJUx790P64s3dbAz6";

fn password(username: &str, password: &str) -> v1::AuthConfig {
    v1::AuthConfig { username: username.into(), password: password.into(), ..Default::default() }
}

fn basic(pair: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

/// Debian's registry over the lab's images. It wants a client certificate and a password.
async fn start_secure_registry(folder: &Path) -> std::process::Child {
    sh(&format!(
        "cd {}; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        for name in server client; do
          $new -subj /CN=$name -CA ca.pem -CAkey ca.key -keyout $name.key -out $name.pem \\
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
        done",
        folder.display()
    ));
    fs::write(folder.join("htpasswd"), format!("ali:{BCRYPT}\n")).unwrap();
    let settings = serde_json::json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": Node::images()}},
        "auth": {"htpasswd": {"realm": "test", "path": "htpasswd"}},
        "http": {"addr": "127.0.0.1:5443", "tls": {"certificate": "server.pem", "key": "server.key", "clientcas": ["ca.pem"]}},
    });
    fs::write(folder.join("secure.yml"), settings.to_string()).unwrap();
    let mut command = Command::new("docker-registry");
    command.args(["serve", "secure.yml"]).current_dir(folder).stdout(Stdio::null()).stderr(Stdio::null());
    let registry = command.spawn().unwrap();
    until("the registry listens", async || TcpStream::connect("127.0.0.1:5443").is_ok()).await;
    registry
}

#[test]
fn a_real_registry_with_tls_client_certificates_and_passwords() {
    on_node(async |node| {
        let mut registry = start_secure_registry(&node.scratch).await;
        let (name, folder) = (format!("{SECURE}/library/busybox:1.36"), node.scratch.display());
        let pull_as = async |auth| pull_over(node.channel(), name.clone(), Some(auth)).await;
        assert_refused(node, &name, "invalid peer certificate").await;
        let trust = format!("[registry.'{SECURE}']\nca_file = '{folder}/ca.pem'\n");
        node.restart_with(&trust).await;
        refused(pull_as(password("ali", "sesame")).await, Code::Unknown);

        let identity = format!("{trust}certificate_file = '{folder}/client.pem'\nkey_file = '{folder}/client.key'\n");
        node.restart_with(&identity).await;
        assert_refused(node, &name, "401 Unauthorized").await;
        let message = refused(pull_as(password("ali", "guess")).await, Code::Unknown);
        assert!(message.contains("401") && !message.contains("guess"), "{message}");
        let elsewhere = v1::AuthConfig { server_address: "https://other.test/v1/".into(), ..password("ali", "sesame") };
        assert_contains(&refused(pull_as(elsewhere).await, Code::Unknown), "no credentials were given");
        pull_as(password("ali", "sesame")).await.unwrap();
        pull_as(v1::AuthConfig { auth: BASE64_STANDARD.encode("ali:sesame"), ..Default::default() }).await.unwrap();
        // Having the image is no reason to answer a pull that the registry would refuse.
        assert_contains(&refused(pull(node, &name).await, Code::Unknown), "401");
        assert_eq!(output_in(node, &name, "echo ran").await, "ran");

        let mirrored = format!("[registry.'far.test']\nmirrors = ['{SECURE}']\nmirrors_only = true");
        node.restart_with(&format!("{identity}username = 'ali'\npassword = 'sesame'\n{mirrored}")).await;
        pull(node, "far.test/library/nginx:1.25").await.unwrap();
        assert!(!node.daemon_log().contains("sesame"));
        registry.kill().and_then(|()| registry.wait()).unwrap();
    });
}

/// Makes `registry` want the token `good`, and gives the service that hands it out for `login`.
fn require_token(registry: &Mock, login: impl Fn(&mock::Request) -> bool + Send + Sync + 'static) -> Mock {
    let service = Mock::start();
    service.behave(move |request, _| match login(request) {
        true if request.method == "POST" => Reply::body(r#"{"access_token": "good"}"#),
        true => Reply::body(r#"{"token": "good"}"#),
        false => Reply::status(401, "X: y"),
    });
    let challenge = format!(r#"WWW-Authenticate: Bearer realm="http://{}/token",service="here""#, service.host);
    registry.behave(move |request, _| match request.header("authorization") {
        "Bearer good" => Reply::Honest,
        _ => Reply::status(401, &challenge),
    });
    service
}

#[test]
fn every_kind_of_login_gets_a_bearer_token() {
    on_node(async |node| {
        let registry = Mock::start();
        let name = registry.push("team/app:1", &Image::of(&[Layer::noise(1, 10), Layer::noise(2, 10)]));
        let pull_as = async |auth| pull_over(node.channel(), name.clone(), Some(auth)).await;

        let service = require_token(&registry, |request| request.header("authorization").is_empty());
        pull(node, &name).await.unwrap();
        let asked: Vec<_> = service.requests().into_iter().map(|request| request.target).collect();
        assert_eq!(asked, ["/token?scope=repository%3Ateam%2Fapp%3Apull&service=here"]);

        require_token(&registry, |request| request.header("authorization") == basic("ali:sesame"));
        refused(pull_as(password("ali", "guess")).await, Code::Unknown);
        pull_as(password("ali", "sesame")).await.unwrap();
        assert!(registry.requests().iter().all(|request| !request.header("authorization").starts_with("Basic")));

        require_token(&registry, |request| request.body.contains("grant_type=refresh_token&refresh_token=again"));
        pull_as(v1::AuthConfig { identity_token: "again".into(), ..Default::default() }).await.unwrap();

        let service = require_token(&registry, |_| false);
        pull_as(v1::AuthConfig { registry_token: "good".into(), ..Default::default() }).await.unwrap();
        assert!(service.requests().is_empty());
    });
}

#[test]
fn credentials_reach_neither_a_mirror_nor_blob_storage() {
    on_node(async |node| {
        let (registry, mirror, storage) = (Mock::start(), Mock::start(), Mock::start());
        let image = Image::of(&[Layer::noise(1, 10)]);
        let name = registry.push("app:1", &image);
        storage.push("app:1", &image);
        let ask_for_password = || Reply::status(401, "WWW-Authenticate: Basic realm=x");
        mirror.behave(move |_, _| ask_for_password());
        let elsewhere = storage.host.clone();
        registry.behave(move |request, _| match request.header("authorization") == basic("ali:sesame") {
            false => ask_for_password(),
            true if request.target.contains("/blobs/") => {
                Reply::status(307, format!("Location: http://{elsewhere}{}?signature=private", request.target))
            }
            true => Reply::Honest,
        });
        node.restart_with(&format!("[registry.'{}']\nmirrors = ['http://{}']", registry.host, mirror.host)).await;
        let attempt = async || pull_over(node.channel(), name.clone(), Some(password("ali", "sesame"))).await;
        let assert_got_none = |server: &Mock| {
            assert!(!server.requests().is_empty());
            assert!(server.requests().iter().all(|request| request.header("authorization").is_empty()));
        };

        let challenge = format!("WWW-Authenticate: Bearer realm=http://{}/token", storage.host);
        storage.behave(move |_, _| Reply::status(401, &challenge));
        assert!(!refused(attempt().await, Code::Unknown).contains("private"));
        assert_got_none(&storage);
        storage.behave(|_, _| Reply::Honest);
        attempt().await.unwrap();
        assert_got_none(&storage);
        assert_got_none(&mirror);
    });
}

#[test]
fn the_command_line_uses_dockers_logins_and_helpers() {
    on_node(async |node| {
        let (registry, folder) = (Mock::start(), node.scratch.display());
        let name = registry.push("app:1", &Image::of(&[Layer::noise(1, 10)]));
        require_token(&registry, |request| request.header("authorization") == basic("ali:sesame"));
        let pull_with = |config: serde_json::Value| {
            fs::create_dir_all(node.scratch.join(".docker")).unwrap();
            fs::write(node.scratch.join(".docker/config.json"), config.to_string()).unwrap();
            let mut command = node.hull();
            command
                .args(["image", "pull", &name])
                .env_remove("DOCKER_CONFIG")
                .env("HOME", &node.scratch)
                .env("PATH", &node.scratch);
            let output = command.output().unwrap();
            (output.status.success(), String::from_utf8(output.stderr).unwrap())
        };
        assert_contains(&pull_with(serde_json::json!({})).1, "no credentials were given");
        assert!(
            pull_with(serde_json::json!({"auths": {&registry.host: {"auth": BASE64_STANDARD.encode("ali:sesame")}}})).0
        );
        let (_, message) = pull_with(serde_json::json!({"auths": {&registry.host: "sesame"}}));
        assert!(message.contains("config.json: line 1") && !message.contains("sesame"), "{message}");

        let helper = format!(
            r#"read server; [ $server = {} ] && echo '{{"Username": "ali", "Secret": "sesame"}}'"#,
            registry.host
        );
        fs::write(node.scratch.join("docker-credential-vault"), format!("#!/bin/sh\n{helper}\n")).unwrap();
        sh(&format!("chmod +x {folder}/docker-credential-vault"));
        assert!(pull_with(serde_json::json!({"credsStore": "absent", "credHelpers": {&registry.host: "vault"}})).0);
    });
}
