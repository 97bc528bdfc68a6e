<configuration>
  <property name="dfs.replication" value="1"/>
  <property name="dfs.permissions.enabled" value="false"/>
  <property name="dfs.datanode.hostname" value="192.0.2.1"/>
  <property name="dfs.namenode.datanode.registration.ip-hostname-check" value="false"/>
</configuration>
