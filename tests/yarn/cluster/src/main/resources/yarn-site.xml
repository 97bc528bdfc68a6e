<configuration>
  <property name="yarn.resourcemanager.ha.enabled" value="true"/>
  <property name="yarn.resourcemanager.ha.automatic-failover.enabled" value="false"/>
  <property name="yarn.resourcemanager.ha.rm-ids" value="rm1,rm2"/>
  <property name="yarn.resourcemanager.cluster-id" value="test"/>
  <property name="yarn.resourcemanager.address.rm1" value="192.0.2.1:8032"/>
  <property name="yarn.resourcemanager.scheduler.address.rm1" value="192.0.2.1:8030"/>
  <property name="yarn.resourcemanager.resource-tracker.address.rm1" value="192.0.2.1:8031"/>
  <property name="yarn.resourcemanager.admin.address.rm1" value="192.0.2.1:8033"/>
  <property name="yarn.resourcemanager.webapp.address.rm1" value="192.0.2.1:8088"/>
  <property name="yarn.resourcemanager.webapp.https.address.rm1" value="192.0.2.1:8090"/>
  <property name="yarn.resourcemanager.address.rm2" value="192.0.2.1:9032"/>
  <property name="yarn.resourcemanager.scheduler.address.rm2" value="192.0.2.1:9030"/>
  <property name="yarn.resourcemanager.resource-tracker.address.rm2" value="192.0.2.1:9031"/>
  <property name="yarn.resourcemanager.admin.address.rm2" value="192.0.2.1:9033"/>
  <property name="yarn.resourcemanager.webapp.address.rm2" value="192.0.2.1:9088"/>
  <property name="yarn.resourcemanager.webapp.https.address.rm2" value="192.0.2.1:9090"/>
  <property name="yarn.resourcemanager.connect.retry-interval.ms" value="500"/>
  <property name="yarn.client.failover-sleep-base-ms" value="200"/>
  <property name="yarn.client.failover-sleep-max-ms" value="1000"/>
  <property name="yarn.client.failover-max-attempts" value="10000"/>
  <property name="yarn.resourcemanager.am.max-attempts" value="1"/>
  <property name="yarn.resourcemanager.nodemanagers.heartbeat-interval-ms" value="500"/>
  <property name="yarn.node-attribute.fs-store.root-dir" value="file://${user.dir}/attributes-${yarn.resourcemanager.ha.id}"/>
  <property name="yarn.cluster.max-application-priority" value="10"/>
  <property name="yarn.scheduler.minimum-allocation-mb" value="256"/>
  <property name="yarn.scheduler.maximum-allocation-mb" value="768"/>
  <property name="yarn.scheduler.maximum-allocation-vcores" value="1"/>

  <property name="yarn.nodemanager.hostname" value="10.0.2.20"/>
  <property name="yarn.nodemanager.address" value="10.0.2.20:8041"/>
  <property name="yarn.nodemanager.bind-host" value="0.0.0.0"/>
  <property name="yarn.nodemanager.resource.memory-mb" value="1280"/>
  <property name="yarn.nodemanager.resource.cpu-vcores" value="2"/>
  <property name="yarn.nodemanager.local-dirs" value="/mnt/yarn"/>
  <property name="yarn.nodemanager.log-dirs" value="/var/log/containers"/>
  <property name="yarn.nodemanager.aux-services" value="mapreduce_shuffle"/>
  <property name="yarn.nodemanager.disk-health-checker.enable" value="false"/>
  <!-- Its own checks would end a runaway for passing its allocation, before the node is short. -->
  <property name="yarn.nodemanager.container-monitor.enabled" value="false"/>
  <property name="yarn.nodemanager.resource-monitor.interval-ms" value="0"/>

  <!-- What docs/yarn.md asks of an operator. -->
  <property name="yarn.nodemanager.container-executor.class" value="org.apache.hadoop.yarn.server.nodemanager.${executor}ContainerExecutor"/>
  <property name="yarn.nodemanager.linux-container-executor.path" value="/opt/levee/container-executor"/>
  <property name="yarn.nodemanager.linux-container-executor.cgroups.v2.enabled" value="true"/>
  <property name="yarn.nodemanager.resource.cpu.enabled" value="${cgroups}"/>
  <property name="yarn.nodemanager.resource.memory.enabled" value="${cgroups}"/>
  <property name="yarn.nodemanager.resource.memory.enforced" value="false"/>
  <property name="yarn.nodemanager.container-state-transition-listener.classes" value="sh.levee.yarn.LeveePlugin"/>
  <property name="yarn.nodemanager.node-attributes.provider" value="script"/>
  <property name="yarn.nodemanager.node-attributes.provider.script.path" value="/opt/levee/levee"/>
  <property name="yarn.nodemanager.node-attributes.provider.script.opts" value="attributes"/>
  <property name="yarn.nodemanager.node-attributes.provider.fetch-interval-ms" value="2000"/>
</configuration>
