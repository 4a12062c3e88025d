//! `--registry`, against a real registry with TLS and a password, on the loopback interface of a lab host.
//! skopeo pulls in a kubelet's place, with the image and the Secret that the pod's spec names.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PodSpec, Secret};
use kube::Api;
use pontoon_lab::ApiServer;

use crate::servers::{HOST, PASSWORD, log_in, start_registry, trusting};
use crate::{VERSION, package, shell};

const REGISTRY: &str = "127.0.0.1:5000/team/pontoon";

#[tokio::test]
async fn the_images_are_pushed_and_pods_name_them_with_a_secret_that_can_pull_them() -> Result<()> {
    let server = ApiServer::start().await?;
    let (host, dir) = (server.host(), server.dir());
    let _registry = start_registry(host, dir).await?;
    let trusting = |command| trusting(command, dir);
    let run = async |script: &str| trusting(shell(host, dir, script)).run().await;
    let dist = dir.join("dist");
    let pushing = trusting(package(host, &dist)).arg(format!("--registry={REGISTRY}/"));

    let refused = pushing.clone().output().await?;
    assert!(
        !refused.status.success() && refused.stderr.contains(&format!("skopeo login {HOST}")),
        "{refused:?}"
    );
    assert!(refused.stderr.contains("authentication required"), "{refused:?}");
    assert_eq!(dist.read_dir()?.count(), 0, "its files would name images that are not there");

    log_in(host, dir).await?;
    pushing.run().await?;
    run("rm auth.json").await?;
    let left = "{ cat dist/*.yaml dist/*/*/*; zcat dist/*.tgz; } | grep -a localhost/pontoon- || true";
    assert_eq!(run(left).await?, "");
    let components = run("cat dist/*/*/infrastructure-components.yaml").await?;
    let delivered = format!("--ccm-image={REGISTRY}/pontoon-ccm:{VERSION}");
    assert!(
        components.contains(&delivered) && components.contains(&format!("{REGISTRY}/pontoon-capi:{VERSION}"))
    );

    let secret = ["create", "secret", "docker-registry", "pull", "--docker-username=builder"];
    let login = [format!("--docker-server={HOST}"), format!("--docker-password={PASSWORD}")];
    server.kubectl(secret).args(login).run().await?;
    let proxmox = "--set=proxmox.apiURL=https://192.0.2.5:8006,proxmox.existingSecret=proxmox";
    for (program, values) in [("pontoon-ccm", Some(proxmox)), ("pontoon-capi", None)] {
        let chart = dist.join(format!("{program}-{VERSION}.tgz"));
        let install = server.command("helm").args(["install", program]).arg(chart);
        install.arg("--set=imagePullSecrets[0].name=pull").args(values).run().await?;

        let pod = pod_of(&server, program).await?;
        let image = pod.containers[0].image.as_deref().context("no image")?;
        assert_eq!(image, format!("{REGISTRY}/{program}:{VERSION}"));
        assert_eq!(
            pod.containers[0].args.iter().flatten().any(|arg| *arg == delivered),
            program == "pontoon-capi"
        );
        let secret =
            &pod.image_pull_secrets.iter().flatten().next().context("the pod has no pull secret")?.name;
        let secret = Api::<Secret>::default_namespaced(server.client()).get(secret).await?;
        std::fs::write(dir.join("pull.json"), &secret.data.context("no data")?[".dockerconfigjson"].0)?;

        let pull = format!("skopeo copy --quiet docker://{image} dir:{program}");
        assert!(format!("{:?}", run(&pull).await).contains("authentication required"));
        run(&format!("{pull} --authfile=pull.json")).await?;
        let start = format!(
            "cd {program}; mkdir root; tar -xf $(ls -S | head -n 1) -C root
             chroot --userspec=65532:65532 root /entrypoint --version"
        );
        assert_eq!(run(&start).await?, format!("{program} {VERSION}\n"));
    }
    Ok(())
}

async fn pod_of(server: &ApiServer, name: &str) -> Result<PodSpec> {
    let deployment = Api::<Deployment>::default_namespaced(server.client()).get(name).await?;
    deployment.spec.and_then(|spec| spec.template.spec).context("the Deployment has no pod")
}
