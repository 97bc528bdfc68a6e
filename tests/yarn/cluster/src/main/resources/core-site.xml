<configuration>
  <property name="fs.defaultFS" value="hdfs://192.0.2.1:9000"/>
  <property name="ipc.client.connect.max.retries" value="0"/>
  <property name="ipc.client.connect.max.retries.on.timeouts" value="2"/>
  <property name="hadoop.security.group.mapping" value="org.apache.hadoop.security.NullGroupsMapping"/>
</configuration>
