//! Two owners on one agent.

use pontoon_lab::{OWNER, plan};
use serde_json::json;

use crate::fixture::{
    assert_serves, exclusive, in_default_pool, spare_ccm, start_and_settle, under_traffic, within,
};

#[tokio::test]
async fn a_ccm_with_a_scoped_certificate_has_its_own_pool_and_cannot_disturb_another() {
    let lab = exclusive("owners").await;
    let (services, tenant) = (&lab.services, spare_ccm(&lab).await);
    services.create("first", json!({}), json!({})).await;
    let first = services.ready("first").await;
    assert!(in_default_pool(first));

    let dir = lab.dir().join("tenant");
    lab.lbctl(["cert", "issue", "tenant", "--owner", "tenant/ccm", "--dir"]).arg(&dir).run().await.unwrap();
    let files = json!({"cert_file": dir.join("tenant.pem"), "key_file": dir.join("tenant-key.pem")});
    tenant.configure(json!({"lbmanager": files})).unwrap();
    tenant.configure(json!({"lbmanager": {"class": "example.com/tenant", "class_only": true}})).unwrap();
    tenant.set_args(["--controllers=service", "--leader-elect-resource-name=tenant"]);
    let class = json!({"loadBalancerClass": "example.com/tenant"});
    under_traffic(&lab, first, async {
        tenant.start().await.unwrap();
        services.create("second", json!({}), class.clone()).await;
        services.ready("second").await;
    })
    .await;
    let second = services.ready("second").await;
    assert!(within("198.18.23.0/29")(second), "{second}");

    // A renewed certificate is taken up without a restart, as when a kubelet updates the pod's Secret.
    lab.lbctl(["cert", "issue", "renewed", "--owner", "tenant/ccm", "--dir"])
        .arg(dir.join("new"))
        .run()
        .await
        .unwrap();
    for ending in [".pem", "-key.pem"] {
        std::fs::rename(dir.join(format!("new/renewed{ending}")), dir.join(format!("tenant{ending}")))
            .unwrap();
    }
    lab.lbctl(["cert", "revoke", "tenant"]).run().await.unwrap();
    services.create("later", json!({}), class.clone()).await;
    services.ready("later").await;
    services.delete("later").await;
    services.gone("later").await;

    let refusals = [
        ("theirs", json!({"lb.pontoon/ips": first}), class.clone(), "AddressTaken", "another owner"),
        (
            "poolless",
            json!({"lb.pontoon/ips": plan::spare_vip(20).v4()}),
            class,
            "NotPermitted",
            "is in no pool",
        ),
        (
            "trespasser",
            json!({"lb.pontoon/pool": "tenant"}),
            json!({}),
            "NotPermitted",
            "owners of pool tenant",
        ),
    ];
    for (name, annotations, spec, reason, words) in refusals {
        services.create(name, annotations, spec).await;
        services.refused(name, reason, words).await;
        services.delete(name).await;
        services.gone(name).await;
    }

    let owners = lab.lbctl(["owner", "list", "-o", "json"]).run().await.unwrap();
    assert!(owners.contains("\"tenant/ccm\"") && owners.contains(&format!("\"{OWNER}\"")), "{owners}");

    // One owner's silence, and the other's complete set, delete nothing.
    under_traffic(&lab, second, async {
        tenant.stop().await.unwrap();
        lab.ccm().stop().await.unwrap();
        start_and_settle(&lab.ccm(), services).await;
    })
    .await;
    assert_serves(&lab, first, 80).await;

    tenant.start().await.unwrap();
    services.delete("second").await;
    services.gone("second").await;
    tenant.stop().await.unwrap();
}
