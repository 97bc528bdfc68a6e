//! Container ids: `container_[e<epoch>_]<cluster>_<application>_<attempt>_<sequence>`.

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerId {
    pub text: String,
    pub application: String,
    pub attempt: u32,
    /// Whether this is its attempt's first container, which is nearly always the ApplicationMaster.
    pub is_first: bool,
}

impl ContainerId {
    pub fn parse(text: &str) -> Option<Self> {
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
        let mut parts: Vec<_> = text.strip_prefix("container_")?.split('_').collect();
        if parts[0].strip_prefix('e').is_some_and(is_number) {
            parts.remove(0);
        }
        let [cluster, application, attempt, sequence] = parts[..] else { return None };
        parts.iter().copied().all(is_number).then_some(())?;
        Some(Self {
            text: text.into(),
            application: format!("application_{cluster}_{application}"),
            attempt: attempt.parse().ok()?,
            is_first: sequence.parse() == Ok(1),
        })
    }
}
