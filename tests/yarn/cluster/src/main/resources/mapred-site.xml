<configuration>
  <property name="mapreduce.framework.name" value="yarn"/>
  <property name="mapreduce.application.classpath" value="/opt/hadoop/lib/*"/>
  <property name="mapreduce.map.memory.mb" value="256"/>
  <property name="mapreduce.map.speculative" value="false"/>
  <property name="mapreduce.map.java.opts" value="@/opt/levee/java.options"/>
  <property name="yarn.app.mapreduce.am.command-opts" value="@/opt/levee/java.options"/>
  <property name="yarn.app.mapreduce.am.resource.mb" value="256"/>
  <property name="mapreduce.am.max-attempts" value="1"/>
  <!-- Nothing outside the guest can reach the master, so the client must not wait for it. -->
  <property name="mapreduce.job.am-access-disabled" value="true"/>
</configuration>
