//! The API server, which the tests share.

use pontoon_lab::ApiServer;
use tokio::sync::OnceCell;

pub const MANAGER: &str = "manager";

pub async fn server() -> &'static ApiServer {
    static SERVER: OnceCell<ApiServer> = OnceCell::const_new();
    SERVER.get_or_init(start).await
}

/// A client with the permissions of `capi/rbac.yaml`, and no others.
pub fn manager_client(server: &ApiServer) -> kube::Client {
    let mut config = server.config();
    config.auth_info.impersonate = Some(MANAGER.into());
    config.try_into().unwrap()
}

/// A test whose manager watches every namespace needs one of its own.
pub async fn start() -> ApiServer {
    let server = ApiServer::start().await.unwrap();
    server.install_cluster_api().await.unwrap();
    server.kubectl(["create", "-f-"]).stdin(include_str!("../../../../capi/rbac.yaml")).run().await.unwrap();
    let binding = ["create", "clusterrolebinding", MANAGER, "--clusterrole=pontoon-capi", "--user", MANAGER];
    server.kubectl(binding).run().await.unwrap();
    let binding =
        ["create", "rolebinding", MANAGER, "--role=pontoon-capi-leader-election", "--user", MANAGER];
    server.kubectl(binding).run().await.unwrap();
    server
}
