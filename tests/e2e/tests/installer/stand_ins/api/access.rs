//! `/access`: roles, users, tokens and grants.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Params, State, refuse_if};

const PRIVILEGES: &str = "Sys.Audit Sys.AccessNetwork SDN.Audit SDN.Use VM.Audit VM.Clone VM.Allocate VM.PowerMgmt \
    VM.Migrate VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.Network VM.Config.CDROM VM.Config.Options \
    VM.Config.HWType VM.Config.Cloudinit Datastore.Audit Datastore.AllocateSpace Datastore.AllocateTemplate \
    Datastore.Allocate";

impl State {
    pub(super) fn call_access(
        &mut self,
        method: &str,
        route: &str,
        params: &Params,
    ) -> Result<Value, String> {
        let get = |key: &str| params.get(key).cloned().unwrap_or_default();
        let (role, user) = (get("roleid"), get("userid"));
        let token = (user.clone(), get("tokenid"));
        match (method, route) {
            ("GET", "/access/roles") => {
                let role = |(id, all): (_, &BTreeSet<_>)| json!({"roleid": id, "privs": Vec::from_iter(all.clone()).join(",")});
                return Ok(self.roles.iter().map(role).collect());
            }
            ("POST", "/access/roles") | ("PUT", "/access/roles/{roleid}") => {
                refuse_if(
                    self.roles.contains_key(&role) == (method == "POST"),
                    format!("role '{role}' already exists"),
                )?;
                let agent = if self.major == 8 { "VM.Monitor" } else { "VM.GuestAgent.Audit" };
                let privileges: BTreeSet<String> = get("privs").split(',').map(Into::into).collect();
                for it in &privileges {
                    refuse_if(
                        it != agent && !PRIVILEGES.split(' ').any(|known| known == it),
                        format!("invalid privilege '{it}'"),
                    )?;
                }
                let kept = self.roles.remove(&role).filter(|_| get("append") == "1").unwrap_or_default();
                self.roles.insert(role, &kept | &privileges);
            }
            ("DELETE", "/access/roles/{roleid}") => {
                drop(self.roles.remove(&role).ok_or("role does not exist")?)
            }
            ("GET", "/access/users") => {
                let user = |(id, comment): (&String, &String)| {
                    let own = self.tokens.keys().filter(|it| it.0 == *id && get("full") == "1");
                    let tokens: Vec<_> = own.map(|it| json!({"tokenid": it.1})).collect();
                    json!({"userid": id, "comment": comment, "tokens": (!tokens.is_empty()).then_some(tokens)})
                };
                return Ok(self.users.iter().map(user).collect());
            }
            ("POST", "/access/users") => {
                refuse_if(self.users.contains_key(&user), format!("user '{user}' already exists"))?;
                self.users.insert(user, get("comment"));
            }
            ("DELETE", "/access/users/{userid}") => {
                self.users.remove(&user);
                self.tokens.retain(|it, _| it.0 != user);
                self.acl.retain(|it| it[1] != user);
            }
            ("POST", "/access/users/{userid}/token/{tokenid}") => {
                refuse_if(!self.users.contains_key(&user), "no such user")?;
                refuse_if(self.tokens.contains_key(&token), "Token already exists.")?;
                assert_eq!(get("privsep"), "0", "a token with separate privileges would have none");
                let secret = uuid::Uuid::from_u128(fastrand::u128(..)).to_string();
                self.tokens.insert(token.clone(), secret.clone());
                return Ok(
                    json!({"full-tokenid": format!("{user}!{}", token.1), "info": {"privsep": "0"}, "value": secret}),
                );
            }
            ("DELETE", "/access/users/{userid}/token/{tokenid}") => {
                drop(self.tokens.remove(&token).ok_or("no such token")?)
            }
            ("GET", "/access/acl") => {
                let entry = |[path, user, role]: &[String; 3]| json!({"path": path, "ugid": user, "roleid": role, "type": "user"});
                return Ok(self.acl.iter().map(entry).collect());
            }
            ("PUT", "/access/acl") => {
                refuse_if(!self.users.contains_key(&get("users")), "user does not exist")?;
                refuse_if(!self.roles.contains_key(&get("roles")), "role does not exist")?;
                refuse_if(
                    get("path").contains(['<', ' ']) || get("path").contains("//"),
                    "invalid ACL path",
                )?;
                self.acl.insert(["path", "users", "roles"].map(get));
            }
            _ => panic!("no stand-in for {method} {route}"),
        }
        Ok(Value::Null)
    }
}
